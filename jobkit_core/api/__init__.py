"""What users import: handlers, managers, options, filters, and the views that managers return."""
