"""Number formatting, tables, plots and event images, used by the reports and by the views of the tasks."""
