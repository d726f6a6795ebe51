"""Terminal output, figures and HTML reports, built from callbacks and run directories."""
