"""Files to which the script's own code appends. Every replica runs that code, and the file must be one process's.

`files` notices them, and `stream` stands between the script and each open one. `log` has each entry written once, by
the replicas' `notes`. `backup` puts a file back that a late replica has emptied, as it ran the script from its start.
`redo` leaves out the lines that a step has added before a restart, and `unfinished` adds those that a death cut off.
`aside` keeps a late replica from replacing the job's files.
`locks` has replicas take turns at a file that each rewrites. `notices` names the files that none of this covers, such
as one that differs from the writer's `transcript`.
"""
