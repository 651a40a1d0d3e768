"""The state that a script keeps by itself, in attributes and variables, where the framework knows nothing of it.

`places` finds it, from what `source` reads in the script, `values` tells its kinds apart, and `watch` and `readings`
notice changes. `attributes` and `structure` make it part of the job's state. A hook runs on every member and a pass on
one, so `traces` brings what passes set to all members, and `trial` refuses what they build up. `turns` and `teachers`
look after passes and hooks that run later than they would in one process, `gradients` after passes that touch those,
`lead` after what the writer alone changes, and `feeding` after what hooks change in the objects that make batches.
"""
