"""What NCCL holds on a card, outside PyTorch's allocator."""

# The top of the 544 to 688 MB measured on A100s in github.com/NVIDIA/nccl/issues/964.
COMMUNICATOR_BYTES = 688 * 10**6
