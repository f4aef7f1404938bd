"""The kernel family for sm_90a: TMA loads, warp-specialized WGMMA, TMA stores."""
