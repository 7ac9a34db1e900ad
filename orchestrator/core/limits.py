"""Bounds on what is read and stored. `docs/guarantees.md` lists them."""

CONFIG_BYTES = 1_000_000
HEADER_BYTES = 64_000_000
CSV_LINE_CHARACTERS = 16_000_000
JSON_CHARACTERS = 200_000_000
VOCABULARY_BYTES = 256_000_000
# An archive is refused when it passes both of these.
ARCHIVE_BYTES = 1_000_000_000
ARCHIVE_RATIO = 200
IMAGE_PIXELS = 80_000_000
METRICS_PER_RESULT = 10_000
METRIC_NAME_CHARACTERS = 200
EPISODES_PER_RESULT = 1_000_000
STEPS_PER_EPISODE = 1_000_000
BATCHES_OF_UNKNOWN_NUMBER = 200_000
PAIRED_EXAMPLES = 1_000_000
DUMP_BYTES = 64_000_000
LOG_LINES_FIRST = 1_000
LOG_LINES_LAST = 100
LOG_LINE_CHARACTERS = 2_000
LOG_ROWS = 200_000
SAMPLE_ROWS = 500_000
HYPERPARAMETERS = 1_000
# What a file of hyperparameters may expand to, with each value under its whole name.
HYPERPARAMETER_CHARACTERS = 2_000_000
HYPERPARAMETER_VALUES = 100_000
HYPERPARAMETER_DEPTH = 50
SLICES_PER_COLUMN = 200
# A slice with fewer examples is marked as small.
SMALL_SLICE = 30
# Beyond this many labels in a dataset, only each example's loss and confidence are recorded.
RECORDED_POSITIONS = 1_000_000
# These bound the names of values and the ids that a job gives to `ctx.example`.
VALUES_PER_EXAMPLE = 64
EXAMPLE_ID_CHARACTERS = 200
# These bound one recorded text, and all the texts of one set.
EXAMPLE_TEXT_CHARACTERS = 10_000
RECORDED_TEXT_CHARACTERS = 8_000_000
RECORD_BYTES = 2_000_000_000
CONFUSED_PAIRS = 20_000
PICTURES = 24
# These bound what is stored of a trainer's own logs.
LOGS_PER_RUN = 200
LOGGED_CURVES_PER_RUN = 1_000
LOGGED_VALUES_PER_RUN = 200_000
WHOLE_LOG_BYTES = 16_000_000
