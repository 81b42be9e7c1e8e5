"""One record for each operation that works element by element, with its name in each library.

The readers of TensorFlow, TFLite and ONNX graphs, the list of what may run, and the translation of
Lambdas and op layers all take their names from here.
"""

from __future__ import annotations

from typing import NamedTuple


class Elementwise(NamedTuple):
    """
    Attributes:
        name: Its function in `keras.ops`.
        tensorflow: Its operation in a TensorFlow graph.
        functions: TensorFlow's Python functions for it, without `math.` or `nn.`.
        tflite: Its operator in TFLite.
        onnx: Its operator in ONNX.
        is_activation: Whether a layer takes `name` as its `activation`.
    """

    name: str
    tensorflow: str = ""
    functions: tuple[str, ...] = ()
    tflite: str = ""
    onnx: str = ""
    gives_bool: bool = False
    is_activation: bool = False


def _test(
    name: str, tensorflow: str, functions: tuple[str, ...], tflite: str, onnx: str
) -> Elementwise:
    return Elementwise(name, tensorflow, functions, tflite, onnx, gives_bool=True)


def _activation(
    name: str, tensorflow: str, functions: tuple[str, ...], tflite: str, onnx: str
) -> Elementwise:
    return Elementwise(name, tensorflow, functions, tflite, onnx, is_activation=True)


UNARY = (
    Elementwise("abs", "Abs", ("abs",), "ABS", "Abs"),
    Elementwise("arccos", "Acos", ("acos",), "", "Acos"),
    Elementwise("arccosh", "Acosh", ("acosh",), "", "Acosh"),
    Elementwise("arcsin", "Asin", ("asin",), "", "Asin"),
    Elementwise("arcsinh", "Asinh", ("asinh",), "", "Asinh"),
    Elementwise("arctan", "Atan", ("atan",), "", "Atan"),
    Elementwise("arctanh", "Atanh", ("atanh",), "", "Atanh"),
    Elementwise("bitwise_invert", "Invert", ("bitwise.invert",), "", "BitwiseNot"),
    Elementwise("ceil", "Ceil", ("ceil",), "CEIL", "Ceil"),
    Elementwise("cos", "Cos", ("cos",), "COS", "Cos"),
    Elementwise("cosh", "Cosh", ("cosh",), "", "Cosh"),
    Elementwise("erf", "Erf", ("erf",), "", "Erf"),
    Elementwise("erfc", "Erfc", ("erfc",)),
    Elementwise("erfinv", "Erfinv", ("erfinv",)),
    Elementwise("exp", "Exp", ("exp",), "EXP", "Exp"),
    Elementwise("expm1", "Expm1", ("expm1",), "", "Expm1"),
    Elementwise("floor", "Floor", ("floor",), "FLOOR", "Floor"),
    Elementwise("log", "Log", ("log",), "LOG", "Log"),
    Elementwise("log1p", "Log1p", ("log1p",), "", "Log1p"),
    Elementwise("log_sigmoid", "", ("log_sigmoid",)),
    Elementwise("negative", "Neg", ("negative", "neg"), "NEG", "Neg"),
    Elementwise("reciprocal", "Reciprocal", ("reciprocal",), "", "Reciprocal"),
    Elementwise("round", "Round", ("round", "rint"), "ROUND", "Round"),
    Elementwise("rsqrt", "Rsqrt", ("rsqrt",), "RSQRT"),
    Elementwise("sign", "Sign", ("sign",), "SIGN", "Sign"),
    Elementwise("sin", "Sin", ("sin",), "SIN", "Sin"),
    Elementwise("sinh", "Sinh", ("sinh",), "", "Sinh"),
    Elementwise("sqrt", "Sqrt", ("sqrt",), "SQRT", "Sqrt"),
    Elementwise("square", "Square", ("square",), "SQUARE"),
    Elementwise("stop_gradient", "StopGradient", ("stop_gradient",)),
    Elementwise("tan", "Tan", ("tan",), "", "Tan"),
    _test("isfinite", "IsFinite", ("is_finite",), "", ""),
    _test("isinf", "IsInf", ("is_inf",), "", ""),
    _test("isnan", "IsNan", ("is_nan",), "", "IsNaN"),
    _test("logical_not", "LogicalNot", ("logical_not",), "LOGICAL_NOT", "Not"),
    _activation("elu", "Elu", ("elu",), "ELU", ""),
    _activation("hard_sigmoid", "", (), "", ""),
    _activation("hard_silu", "HardSwish", (), "HARD_SWISH", "HardSwish"),
    _activation("relu", "Relu", ("relu",), "RELU", "Relu"),
    _activation("relu6", "Relu6", ("relu6",), "RELU6", ""),
    _activation("selu", "Selu", ("selu",), "", ""),
    _activation("sigmoid", "Sigmoid", ("sigmoid",), "LOGISTIC", "Sigmoid"),
    _activation("silu", "", ("silu", "swish"), "", ""),
    _activation("softplus", "Softplus", ("softplus",), "", "Softplus"),
    _activation("softsign", "Softsign", ("softsign",), "", "Softsign"),
    _activation("tanh", "Tanh", ("tanh",), "TANH", "Tanh"),
)
BINARY = (
    Elementwise("add", "AddV2", ("add",), "ADD", "Add"),
    Elementwise("arctan2", "Atan2", (), "ATAN2"),
    Elementwise("bitwise_and", "BitwiseAnd", ("bitwise.bitwise_and",), "", "BitwiseAnd"),
    Elementwise("bitwise_or", "BitwiseOr", ("bitwise.bitwise_or",), "", "BitwiseOr"),
    Elementwise("bitwise_xor", "BitwiseXor", ("bitwise.bitwise_xor",), "", "BitwiseXor"),
    Elementwise("divide_no_nan", "DivNoNan", ("divide_no_nan",)),
    Elementwise("floor_divide", "FloorDiv", ("floordiv", "floor_div"), "FLOOR_DIV"),
    Elementwise("maximum", "Maximum", ("maximum",), "MAXIMUM", "Max"),
    Elementwise("minimum", "Minimum", ("minimum",), "MINIMUM", "Min"),
    Elementwise("mod", "FloorMod", ("floormod", "mod"), "FLOOR_MOD"),
    Elementwise("multiply", "Mul", ("multiply", "mul"), "MUL", "Mul"),
    Elementwise("power", "Pow", ("pow",), "POW", "Pow"),
    Elementwise("subtract", "Sub", ("subtract", "sub"), "SUB", "Sub"),
    Elementwise("true_divide", "RealDiv", ("divide", "truediv", "realdiv"), "DIV", "Div"),
    _test("equal", "Equal", ("equal", "eq"), "EQUAL", "Equal"),
    _test("greater", "Greater", ("greater",), "GREATER", "Greater"),
    _test("greater_equal", "GreaterEqual", ("greater_equal",), "GREATER_EQUAL", "GreaterOrEqual"),
    _test("less", "Less", ("less",), "LESS", "Less"),
    _test("less_equal", "LessEqual", ("less_equal",), "LESS_EQUAL", "LessOrEqual"),
    _test("logical_and", "LogicalAnd", ("logical_and",), "LOGICAL_AND", "And"),
    _test("logical_or", "LogicalOr", ("logical_or",), "LOGICAL_OR", "Or"),
    _test("logical_xor", "", ("logical_xor",), "", "Xor"),
    _test("not_equal", "NotEqual", ("not_equal", "ne"), "NOT_EQUAL", ""),
)
BY_NAME = {record.name: record for record in (*UNARY, *BINARY)}
BY_TENSORFLOW_NAME = {record.tensorflow: record for record in BY_NAME.values() if record.tensorflow}
