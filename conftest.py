"""What the whole test run needs from the process that it starts in."""

import signal

# A shell starts a background job with SIGINT ignored, and every program that a test starts would inherit
# that. A handler is not inherited, so with one here they get Ctrl-C as they do in a terminal.
signal.signal(signal.SIGINT, signal.default_int_handler)
