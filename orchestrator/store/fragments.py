"""Pieces of SQL that several operations share."""

# An evaluation `e` with its track `t`, its run `r` and its checkpoint `c`.
EVALUATIONS = """
    _evaluations e JOIN _tracks t ON t.id = e.track_id JOIN _runs r ON r.id = t.run_id
    JOIN _checkpoints c ON c.id = e.checkpoint_id
"""
# Keeps the tracks `t` of each job's current version, and adds the job `j`.
CURRENT_VERSION = "JOIN _jobs j ON j.name = t.job AND j.version = t.version"
# These order evaluations along the run's line of training. Those that the trainer has abandoned count as the oldest.
OLDEST_FIRST = "e.position, e.id"
NEWEST_FIRST = "e.position DESC, e.id DESC"
ON_THE_LINE = "e.position >= 0"
# The `repeat` of a row that is to give a checkpoint's first evaluation the scores that it lacks. It is then deleted.
COMPLETION = -1
# The `repeat` of a row that scores a checkpoint again after an upgrade. It is compared, and then deleted.
RECHECK = -2
# An evaluation whose checkpoint was gone before its turn. One without a cause was gone before it could be read.
LOST = "state = 'skipped' AND (cause = 'gone' OR cause IS NULL)"
# The name of the format of the checkpoint `c`. The first release stored it by position.
FORMAT = "coalesce(json_extract(c.found, '$.format'), json_extract(c.found, '$[3].format'))"
