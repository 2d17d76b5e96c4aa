"""`waypost doctor`: checking what a job will depend on, before it runs."""
