"""Makes every decision of a call, from its problem and its tactic, before anything is planned."""
