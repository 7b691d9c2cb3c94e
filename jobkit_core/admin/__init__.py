"""Finding, counting and repairing jobs, for the managers, the command line and the dashboard."""
