"""For tests of deadlines. A busy machine can stall any thread or process for a second or more."""

# Seconds for a deadline that a test waits out, and that healthy calls in the same test have to meet.
SHORT_TIMEOUT = 4
# Seconds for a deadline that should never pass.
LONG_TIMEOUT = 60
