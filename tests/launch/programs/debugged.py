import torch.distributed as dist

dist.init_process_group("gloo")
secret = 111 * (dist.get_rank() + 1)
dist.breakpoint(1)
dist.destroy_process_group()
