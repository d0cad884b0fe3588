"""Which tactic a call uses: the tactic space, the cost model and the measured tables."""
