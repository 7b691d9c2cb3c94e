"""Finding, counting and repairing jobs. The managers, the command line and the dashboard all go through `service`."""
