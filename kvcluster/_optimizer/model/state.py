"""One recurrent layer's state, in vLLM's layouts: a convolution's last inputs, and a matrix for each head."""

from kvcluster._optimizer.model.config import ModelFields

# States keep the 16 bits of the activations, whatever the KV's dtype.
_VALUE_BYTES = 2
_USUAL_KERNEL = 4


def state_bytes(fields: ModelFields) -> int:
    """0 if the fields give no state that is understood."""
    is_wide = "32" in str(fields.get("mamba_ssm_dtype", "mamba_ssm_cache_dtype") or "")
    is_wide |= fields.get("model_type") == "nemotron_h" and fields.get("mamba_ssm_cache_dtype") is None
    matrix_value_bytes, hidden_size = 4 if is_wide else _VALUE_BYTES, fields.count("hidden_size", "d_model")
    kda = ModelFields(fields.table("linear_attn_config"))
    if width := kda.count("num_heads") * kda.count("head_dim"):
        # Kimi's delta attention, whose matrices are in 32 bits.
        return _convolution_bytes(3 * width, kda.count("short_conv_kernel_size")) + 4 * width * kda.count("head_dim")
    if values := fields.count("linear_num_value_heads") * fields.count("linear_value_head_dim"):
        # Gated delta net.
        key_dim, kernel = fields.count("linear_key_head_dim"), fields.count("linear_conv_kernel_dim")
        inputs = 2 * fields.count("linear_num_key_heads") * key_dim + values
        return _convolution_bytes(inputs, kernel) + values * key_dim * matrix_value_bytes
    if state_size := fields.count("mamba_d_state", "ssm_state_size", "state_size"):
        width = fields.count("mamba_n_heads", "mamba_num_heads") * fields.count("mamba_d_head", "mamba_head_dim")
        width = fields.count("mamba_d_ssm") or width or fields.count("mamba_expand", "expand") * hidden_size
        # Mamba 1 has no groups.
        inputs = width + 2 * state_size * fields.count("mamba_n_groups", "mamba_ngroups", "n_groups")
        kernel = fields.count("mamba_d_conv", "conv_kernel")
        return width and _convolution_bytes(inputs, kernel) + width * state_size * matrix_value_bytes
    if kernel := fields.count("conv_L_cache"):  # LFM2.
        return _convolution_bytes(fields.count("conv_dim") or hidden_size, kernel)
    if fields.counts("attn_type_list"):  # MiniMax's lightning attention.
        return fields.count("num_attention_heads") * fields.count("head_dim") ** 2 * _VALUE_BYTES
    return 0


def _convolution_bytes(num_inputs: int, kernel: int) -> int:
    return num_inputs * ((kernel or _USUAL_KERNEL) - 1) * _VALUE_BYTES
