"""What calls and the passing of time do to a job. Only these modules change one."""
