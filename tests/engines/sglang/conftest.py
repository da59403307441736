"""SGLang is imported once, for all the processes that the tests fork."""

from without_gpu import import_sglang

import_sglang()
