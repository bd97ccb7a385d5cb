"""The report of a finished run: its typed model, report.json and report.html."""
