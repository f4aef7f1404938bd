"""The kernel family for every GPU since sm_80: `cp.async` loads and warp-level MMA."""
