"""Random templates, and what they mean as plain Triton.

`programs` writes a template, from `blocks`, `statements`, `accesses` and `expressions`,
and `calls` draws calls and entries for it.
`oracle` runs it through `plain`, with no part of the
specializer or of a plan. `harness` compares that with each generated variant, and
`reducing` cuts a template that fails down to its cause.
"""
