"""Groups on gloo and NCCL that can be abandoned, their rendezvous store, and a replica's own ranks."""
