"""PRISM's strategy over many trajectories: when to prune, how to branch and when to vote."""
