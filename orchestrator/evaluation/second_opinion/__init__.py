"""The checks that a job's version must pass once, before its first score is stored.

`routes` sets our shortcuts beside the plain model, `own_evaluation` sets our figures beside the framework's, and
`lockstep` sets an episode that was played among others beside the same one played alone.
"""
