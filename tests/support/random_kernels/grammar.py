"""Expressions that are well typed, and whose results Triton defines.

`$name` is another rule. A kind of value is a tensor in the shape being asked for;
`$kind?` has any shape that broadcasts to it, and `$kind!` is a scalar. `int` has 32 or
64 bits, `small` has fewer, and `any` is only observed. Capitals give constants.
"""


def rules(text):
    return [it.strip() for it in text.replace("\n", ";").split(";") if it.strip()]


KINDS = ("int", "small", "uint", "float", "bool")
TYPES = {
    "int": rules("tl.int32; tl.int32; tl.int64"),
    "small": rules("tl.int8; tl.int16"),
    "uint": rules("tl.uint8; tl.uint16; tl.uint32; tl.uint64"),
    "float": rules("float32; tl.float16; bfloat16; dtype; wider; tl.float32"),
    "bool": ["tl.int1"],
}
WORDS = {f"{kind}_type": names for kind, names in TYPES.items()} | {
    "ring": rules("+; -; *"),
    "bits": rules("&; |; ^"),
    "divide": rules("//; %"),
    "shift": rules("<<; >>"),
    "compare": rules("<; <=; >; >=; ==; !="),
    "extreme": rules("tl.minimum; tl.maximum"),
    "same_int": rules("* 1; * 0; + 0; - 0; // 1; % 1; << 0; >> 0; | 0; & 0; ^ 0"),
    "same_float": rules(
        "* 1; * 1.0; * 0; * 0.0; + 0; + 0.0; - 0.0; + -0.0; / 1; / 1.0; % 1; * -1"
    ),
    "same_bool": rules("& True; | False; & False; | True; ^ False; ^ True; == True"),
    "DIGIT": rules("0; 1; 1; 2; 3; 7"),
    "POSITIVE": rules("1; 2; 3; 4; 8; 16"),
    "EDGE": rules("0; 1; 2; 3; 4; 5; 7; 8; 9; 15; 16; 17; 24"),
    "SIGNED": rules("0; 1; -1; 2; -3; 5; -8; 100"),
    "LARGE": rules("2**30; 2147483647; -2147483648; 65537; 16777217"),
    "REAL": rules("0.0; -0.0; 1.0; -1.0; 0.1; 0.5; -2.5; 3.0; 1e-08; 70000.0"),
    "TRUTH": rules("True; False"),
    "INT": rules("""
        $SIGNED; $EDGE; $NAMED; $NAMED; ($NAMED $ring $SIGNED); min($NAMED, $EDGE)
        (($SIGNED - $NAMED) $divide $POSITIVE); ($SIGNED if $BOOL else $EDGE)"""),
    "NAMED": ["$int_or_parameter_constant"],  # a helper's, which its caller may fix
    "FLOAT": rules("$REAL; $REAL; $float_constant; ($REAL $ring $INT); ($INT / 3)"),
    "BOOL": rules("""
        $bool_constant; $bool_constant; $bool_constant; (not $bool_constant); $TRUTH
        (mode == "float16"); (mode != "plain"); (dtype == float16); (wider != dtype)
        ($int_constant $compare $EDGE); ($bool_constant and $bool_constant)"""),
    "divisor": rules("$POSITIVE; -2; -3; $size; $size; ($int? & 14 | 1)"),
    "test": rules("$bool!; $bool!; $edge; $edge; $BOOL; $BOOL"),
    "edge": rules("""
        ($size $compare $EDGE); ($size % $POSITIVE $compare $DIGIT)
        ($EDGE $compare $size); ($size $compare $size); ($size - $EDGE $compare 0)
        ($size // $POSITIVE $compare $DIGIT); ($size * $LARGE $compare 0)
        (tl.cdiv($size, $POSITIVE) $compare $DIGIT); ($size * $size % 8 == 0)
        (($size + $DIGIT) % $POSITIVE == 0); ($size.to(tl.int8) * 16 $compare 0)"""),
}


def _shared(kind):
    text = """
        tl.where($bool?, $K, $K?); tl.where($bool, $K?, $K?); tl.where($BOOL, $K?, $K)
        ($K if $BOOL else $K); $int.to($K_type); tl.cast($int, $K_type)
        $bool.to($K_type); $small.to($K_type); $uint.to($K_type); $K.to($K_type)
        $K.to($K?.dtype); ($K.to(T) if $bool! else $K.to(T))"""
    return rules(text.replace("$K", f"${kind}").replace("(T)", f"({TYPES[kind][0]})"))


def _whole(kind, literal):
    text = """
        ($K $ring $K?); ($K? $ring $K); ($K $bits $K?); ($K $ring L); (L $ring $K)
        ($K $same_int); ($K $same_int); (1 * $K); (0 * $K); (0 + $K); (0 - $K); (~$K)
        ($K $divide $POSITIVE); ($K $shift $DIGIT); $extreme($K, $K?); ($K & True)
        ($K * $POSITIVE $divide $POSITIVE); ($K + L + L); ($K * L * L); ($K * $BOOL)
        tl.where($bool, $K?, L)"""
    return rules(
        text.replace("$K", f"${kind}")
        .replace(" L", f" {literal}")
        .replace("(L", f"({literal}")
    )


VALUES = {
    "int": _shared("int") + _whole("int", "$INT") + rules("""
        ($int $divide $divisor); (($SIGNED - $int) $divide $divisor); (-$int)
        ($int * $LARGE); ($int + $LARGE); ($int $shift ($int? & 7)); tl.abs($int)
        ($small $ring $int?); ($small? $ring $int); ($bool * $INT); ($bool + 0)
        ($bool * 1 + $bool? * 1); ($int $ring $bool?); tl.cdiv($int, $size)
        tl.cdiv($int, $POSITIVE); $extreme($int, $INT); $extreme($small, $SIGNED)
        tl.where($bool, $INT, $INT); ($small $ring $size); ($small $divide $size)
        (($int % 64 - 3) / 2).to($int_type); ($int.to(tl.int64) * $LARGE)
        ($bool & 1); ($int & -1); ($int * $size $divide $size)"""),
    "small": _shared("small") + _whole("small", "$SIGNED") + ["(-$small)"],
    "uint": _shared("uint") + _whole("uint", "$EDGE"),
    "float": _shared("float") + rules("""
        ($float $ring $float?); ($float? $ring $float); ($float $ring $FLOAT)
        ($FLOAT $ring $float); ($float $same_float); ($float $same_float); (-$float)
        (0 - $float); (0.0 + $float); (1 * $float); (0 * $float); tl.abs($float)
        ($float / $float?); ($float % $float?); ($float % $FLOAT); ($float / $size)
        ($float $ring $size); ($float $ring $int?); ($float $ring $INT); ($int / $size)
        ($int * $FLOAT); ($int + 0.0); ($int / 1); ($bool * 1.0); ($float * $bool?)
        ($float + $REAL + $REAL); ($float * $REAL * $REAL); $extreme($float, $FLOAT)
        tl.where($bool, $FLOAT, $FLOAT); tl.where($bool?, $float, $FLOAT)
        ($float * $float!); ($float + $float!); $extreme($float, $float?)"""),
    "bool": _shared("bool") + rules("""
        ($int $compare $int?); ($int $compare $INT); ($int $compare $size)
        ($float $compare $float?); ($float $compare $FLOAT); ($uint $compare $EDGE)
        ($small $compare $SIGNED); ($uint $compare $int?); ($int % $POSITIVE == 0)
        ($bool $bits $bool?); ($bool? $bits $bool); ($bool $same_bool); (~$bool)
        ($bool $bits $BOOL); (True & $bool); ($bool $bits $edge); ($edge & $bool)
        $float.to(tl.int1)"""),
    "any": [f"${it}" for it in (*KINDS, "int", "float")] + rules("""
        ($uint $ring $int?); ($small $ring $uint?); ($uint $ring $size)
        ($float $ring $small?); tl.where($test, $float?, $int); ($bool * $bool?)
        tl.where($test, $small, $int?); ($small if $BOOL else $float)"""),
}
SCALARS = {
    "int": rules("""
        $size; $size; ($size $ring $size); (($SIGNED - $size) $divide $divisor)
        ($size $divide $POSITIVE); min($int, $INT); max($int, $int)
        tl.cast($INT, $int_type); ($size - 1 + 1)
        ($SIGNED if $bool else $SIGNED); tl.cdiv($size, $POSITIVE); $size.to($int_type)
        tl.program_id(0); tl.num_programs(0); $extreme($INT, $INT)"""),
    "small": rules("tl.cast($size * 50, $small_type)"),
    "uint": rules("(0 - $size).to($uint_type)"),
    "float": rules("""
        ($size / $POSITIVE); tl.cast($size, $float_type); ($size * $FLOAT)
        tl.cast($FLOAT, $float_type); ($REAL if $bool else $REAL)"""),
    "bool": rules(
        """
        $edge; $edge; $edge; $edge; ($bool and $bool); ($bool or $bool); (not $bool)"""
    ),
    "any": rules("$INT; $FLOAT; $BOOL; ($BOOL and $bool); ($bool or $BOOL)"),
}
