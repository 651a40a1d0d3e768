"""What callers are told of a job. No view changes one."""
