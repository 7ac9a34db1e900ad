"""The only code that touches a watched directory: it finds, judges and copies checkpoints.

Trainers' files are opened with plain reads alone. Nothing here locks, maps or links them.
"""
