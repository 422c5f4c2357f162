"""Data, the harness, the studies, the reports and the command line."""
