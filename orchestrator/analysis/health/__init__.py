"""The rules by which a run is judged to have gone wrong. They are pure functions of what is stored."""
