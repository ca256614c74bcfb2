"""A run's JSON as Markdown and charts: `python -m benchmarks.report RUN.json FOLDER`."""
