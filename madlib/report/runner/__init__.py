"""`madlib reproduce`: record what the notebooks need, and execute them with Papermill."""
