"""Schemas for the operators that ONNX Runtime adds to the standard, which the `onnx` package does not know.

A row has the inputs, the outputs and the attributes. An input is ``name:types``, and a capital letter is a type that
its inputs share. ``?`` marks what is optional, and ``*`` what repeats. An attribute is ``name:KIND``, with ``!`` if it
is required, or ``name=default``. A default matters only where no converter takes the attribute.
"""

import ast

from onnx import helper
from onnx.defs import OpSchema

MICROSOFT = "com.microsoft"

_FLOATS = "float float16 bfloat16 double"
_TYPES = {
    "T": _FLOATS,
    "U": _FLOATS,
    "Q": "int8 uint8",
    "R": "int8 uint8",
    "S": "int8 uint8",
    "N": "int8 uint8 int16 uint16 int32 int4 uint4",
    "G": "uint8 int4 uint4",
    "I": "int32 int64",
    "Z": f"uint8 {_FLOATS}",
    "V": "int8 uint8 float",
}
_WINDOW = "auto_pad:STRING kernel_shape:INTS pads:INTS strides:INTS"
_CONVOLUTION = f"{_WINDOW} dilations:INTS group:INT"
_GEMM = "alpha:FLOAT transA:INT transB:INT"
_SOFTMAX = "num_heads:INT! mask_filter_value:FLOAT scale:FLOAT unidirectional:INT"
_UNARY = "X:Q X_scale:float X_zero_point:Q? Y_scale:float Y_zero_point:Q?"
_BINARY = "A:Q A_scale:float A_zero_point:Q? B:Q B_scale:float B_zero_point:Q? C_scale:float C_zero_point:Q?"
_SKIP_OUTPUTS = "output mean? inv_std_var? input_skip_bias_sum?"
_TABLES = ("word_embedding", "position_embedding", "segment_embedding", "gamma", "beta")

_MICROSOFT = {
    "Attention": (
        "input:T weights:T bias:T? mask_index:int32? past:T? attention_bias:T? past_sequence_length:int32?",
        "output present?",
        f"{_SOFTMAX} qkv_hidden_sizes:INTS do_rotary=0 rotary_embedding_dim=0 past_present_share_buffer=0",
    ),
    "BiasGelu": ("A:T B:T", "C", ""),
    "DequantizeLinear": ("x:N x_scale:T x_zero_point:N?", "y", "axis:INT"),
    "DynamicQuantizeLSTM": (
        "X:float W:Q R:Q B:float? sequence_lens:int32? initial_h:float? initial_c:float? P:float? "
        "W_scale:float W_zero_point:Q R_scale:float R_zero_point:Q",
        "Y? Y_h? Y_c?",
        "activation_alpha:FLOATS activation_beta:FLOATS activations:STRINGS clip:FLOAT direction:STRING "
        "hidden_size:INT input_forget:INT",
    ),
    "DynamicQuantizeMatMul": ("A:float B:Q b_scale:float b_zero_point:Q? bias:float?", "Y", ""),
    "EmbedLayerNormalization": (
        "input_ids:int32 segment_ids:int32? word_embedding:T position_embedding:T segment_embedding:T? gamma:T "
        "beta:T mask:int32? position_ids:int32?",
        "output mask_index? embedding_sum?",
        "epsilon:FLOAT mask_index_type:INT",
    ),
    "FastGelu": ("X:T bias:T?", "Y", ""),
    "FusedConv": ("X:T W:T B:T? Z:T?", "Y", f"{_CONVOLUTION} activation:STRING activation_params:FLOATS"),
    "FusedGemm": (
        "A:T B:T C:T?",
        "Y",
        f"{_GEMM} beta:FLOAT activation:STRING activation_alpha:FLOAT activation_beta:FLOAT activation_gamma:FLOAT",
    ),
    "FusedMatMul": ("A:T B:T", "Y", f"{_GEMM} transBatchA:INT transBatchB:INT"),
    "GatherBlockQuantized": (
        "data:G indices:I scales:T zero_points:G?",
        "output",
        "bits:INT block_size:INT gather_axis:INT quantize_axis:INT",
    ),
    "Gelu": ("X:T", "Y", ""),
    "GroupQueryAttention": (
        "query:T key:T? value:T? past_key:T? past_value:T? seqlens_k:int32 total_sequence_length:int32 "
        "cos_cache:T? sin_cache:T? position_ids:int64? attention_bias:T? head_sink:T? k_scale:float? "
        "v_scale:float? q_norm_weight:T? k_norm_weight:T? query_seqlens:int32?",
        "output present_key? present_value? output_qk?",
        "num_heads:INT! kv_num_heads:INT! causal:INT do_rotary:INT local_window_size:INT qk_output:INT "
        "rotary_interleaved:INT scale:FLOAT smooth_softmax:INT softcap:FLOAT k_norm_epsilon:FLOAT "
        "q_norm_epsilon:FLOAT qk_norm_epsilon:FLOAT k_quant_type='NONE' v_quant_type='NONE' "
        "kv_cache_bit_width=0 sliding_window_cache=0",
    ),
    "MatMulIntegerToFloat": ("A:Q B:R a_scale:T b_scale:T a_zero_point:Q? b_zero_point:R? bias:T?", "Y", ""),
    "MatMulNBits": (
        "A:T B:uint8 scales:T zero_points:Z? g_idx:int32? bias:T?",
        "Y",
        "K:INT! N:INT! block_size:INT! accuracy_level:INT bits:INT weight_prepacked=0",
    ),
    "MultiHeadAttention": (
        "query:T key:T? value:T? bias:T? key_padding_mask:int32? attention_bias:T? past_key:T? past_value:T? "
        "past_sequence_length:int32? cache_indirection:int32?",
        "output present_key? present_value? qk?",
        _SOFTMAX,
    ),
    "QAttention": (
        "input:Q weight:R bias:T input_scale:T weight_scale:T mask_index:int32? input_zero_point:Q? "
        "weight_zero_point:R? past:T?",
        "output present?",
        f"{_SOFTMAX} do_rotary=0 past_present_share_buffer=0",
    ),
    "QEmbedLayerNormalization": (
        "input_ids:int32 segment_ids:int32? word_embedding:Q position_embedding:Q segment_embedding:Q? gamma:Q "
        "beta:Q mask:int32? "
        + " ".join(
            f"{table}_{part}{'?' * table.startswith('segment')}"
            for part in ("scale:float", "zero_point:Q")
            for table in _TABLES
        ),
        "output mask_index",
        "epsilon:FLOAT",
    ),
    "QGemm": (
        "A:Q a_scale:float a_zero_point:Q B:R b_scale:float b_zero_point:R C:int32? y_scale:float? y_zero_point:S?",
        "Y",
        _GEMM,
    ),
    "QLinearAdd": (_BINARY, "C", ""),
    "QLinearAveragePool": (_UNARY, "Y", f"{_WINDOW} ceil_mode:INT channels_last:INT count_include_pad:INT"),
    "QLinearConcat": ("Y_scale:float Y_zero_point:Q inputs:V*", "Y", "axis:INT!"),
    "QLinearConv": (
        "x:Q x_scale:float x_zero_point:Q w:R w_scale:float w_zero_point:R y_scale:float y_zero_point:S B:int32?",
        "y",
        f"{_CONVOLUTION} channels_last:INT",
    ),
    "QLinearGlobalAveragePool": (_UNARY, "Y", "channels_last:INT"),
    "QLinearLeakyRelu": (_UNARY, "Y", "alpha:FLOAT"),
    "QLinearMul": (_BINARY, "C", ""),
    "QLinearReduceMean": (_UNARY, "Y", "axes:INTS! keepdims:INT!"),
    "QLinearSigmoid": (_UNARY, "Y", ""),
    "QLinearSoftmax": (_UNARY, "Y", "axis:INT opset:INT!"),
    "QLinearWhere": (
        "condition:bool X:Q x_scale:float x_zero_point:Q Y:Q y_scale:float y_zero_point:Q z_scale:float "
        "z_zero_point:Q",
        "Z",
        "",
    ),
    "QuantizeLinear": ("x:T y_scale:T y_zero_point:N?", "y", "axis:INT"),
    "QuickGelu": ("X:T", "Y", "alpha:FLOAT"),
    "RotaryEmbedding": (
        "input:T position_ids:int64 cos_cache:T sin_cache:T",
        "output",
        "interleaved:INT num_heads:INT rotary_embedding_dim:INT is_packed_batching=0 scale=1.0",
    ),
    "SkipLayerNormalization": ("input:T skip:T gamma:T beta:T? bias:T?", _SKIP_OUTPUTS, "epsilon:FLOAT"),
    "SkipSimplifiedLayerNormalization": ("input:T skip:T gamma:T bias:T?", _SKIP_OUTPUTS, "epsilon:FLOAT"),
}
_NORM = "axis:INT epsilon:FLOAT stash_type:INT"
_ROWS = {
    **{(MICROSOFT, op_type): row for op_type, row in _MICROSOFT.items()},
    # The optimiser writes this one into models of any opset, though the standard has it only from 17.
    ("", "LayerNormalization"): ("X:T Scale:U B:U?", "Y Mean? InvStdDev?", _NORM),
    ("", "SimplifiedLayerNormalization"): ("X:T scale:U", "Y inv_std_var?", _NORM),
}
_OPTIONS = {"?": OpSchema.FormalParameterOption.Optional, "*": OpSchema.FormalParameterOption.Variadic}


def contrib_schema(domain: str, op_type: str) -> OpSchema | None:
    if (domain, op_type) not in _ROWS:
        return None
    inputs, outputs, attributes = (part.split() for part in _ROWS[domain, op_type])
    return OpSchema(
        op_type,
        domain,
        1,
        inputs=list(map(_formal, inputs)),
        outputs=list(map(_formal, outputs)),
        type_constraints=[
            (name, [f"tensor({each})" for each in _TYPES[name].split()], "") for name in _TYPES
        ],
        attributes=list(map(_attribute, attributes)),
    )


def _formal(text: str) -> OpSchema.FormalParameter:
    """Nothing reads the types of outputs, which the converters decide."""
    name, _, types = text.rstrip("?*").partition(":")
    option = _OPTIONS.get(text[-1], OpSchema.FormalParameterOption.Single)
    spelled = types if types in _TYPES else f"tensor({types or 'float'})"
    return OpSchema.FormalParameter(name, spelled, param_option=option, is_homogeneous=text[-1] != "*")


def _attribute(text: str) -> OpSchema.Attribute:
    if "=" in text:
        name, default = text.split("=")
        return OpSchema.Attribute(name, helper.make_attribute(name, ast.literal_eval(default)))
    name, kind = text.rstrip("!").split(":")
    return OpSchema.Attribute(name, getattr(OpSchema.AttrType, kind), required=text.endswith("!"))
