"""From a call of a decorated kernel to its launch: guards, generated launchers, tuning and `torch.compile`."""
