"""What a job is: the calls that come in, the rows that are stored, and the indexes over them."""
