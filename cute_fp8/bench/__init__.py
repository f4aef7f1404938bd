"""Times our kernels beside other libraries': `suites` lists the cases, `runner` runs them, and `report` shows them."""
