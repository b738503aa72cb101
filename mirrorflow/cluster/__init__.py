"""Who is in the job, and how its processes reach each other."""
