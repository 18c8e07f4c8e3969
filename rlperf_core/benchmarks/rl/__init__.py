"""RL training throughput."""

# Making an optimiser imports torch._dynamo, which takes as long again as torch.
LEARNER_MODULES = ("torch", "torch._dynamo", "gymnasium")
