"""From named columns to scores and labels. `decision.decide` is the only place that chooses."""
