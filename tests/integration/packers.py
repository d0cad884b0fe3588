"""Each publisher's way to store a matrix, written without the product's code.

A packer takes a shape, and returns random tensors by the endings of their names, with the `[rows, K]` values
that they stand for. Those have about the size that keeps activations near 1.
"""

import functools

import torch

FP8 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]
STATIC_SCALE = 64 / 448  # for activations up to 64


def scales_for(codes, height, width):
    """Returns a scale for each block of codes. They differ by up to four times."""
    rows, depth = codes.shape
    shape = -(-rows // height), -(-depth // width)
    return torch.empty(shape).uniform_(-1, 1).exp2() / (codes.float().std() * depth**0.5)


def scaled(codes, scales, height, width):
    spread = scales.float().repeat_interleave(height, 0).repeat_interleave(width, 1)
    return codes.float() * spread[: len(codes), : codes.shape[1]]


def as_bytes(nibbles):
    return (nibbles[:, ::2] + 16 * nibbles[:, 1::2]).to(torch.uint8).contiguous()


def as_words(nibbles):
    return as_bytes(nibbles).view(torch.int32)


def eight_bit(shape, ending, block=(128, 128), dtype=FP8, store=lambda scales: scales):
    height, width = (size or whole for size, whole in zip(block, shape, strict=True))
    codes = (32 * torch.randn(shape)).clamp(-127, 127).to(dtype)
    scales = store(scales_for(codes, height, width))
    return {"weight": codes, ending: scales}, scaled(codes, scales, height, width)


def e8m0(scales):
    return scales.to(torch.float8_e8m0fnu)


fp8_block = functools.partial(eight_bit, ending="weight_scale_inv")
fp8_block_bf16 = functools.partial(fp8_block, store=torch.Tensor.bfloat16)
fp8_block_powers = functools.partial(fp8_block, store=lambda scales: e8m0(scales).float())
fp8_block_v4 = functools.partial(eight_bit, ending="scale", store=e8m0)
fp8_channel = functools.partial(
    eight_bit, ending="weight_scale", block=(1, None), store=torch.Tensor.bfloat16
)
int8_channel = functools.partial(fp8_channel, dtype=torch.int8)
int8_block = functools.partial(fp8_block, dtype=torch.int8)


def fp8_tensor(shape):
    tensors, values = eight_bit(shape, "weight_scale", (None, None))
    tensors["weight_scale"] = tensors["weight_scale"].reshape(())
    return tensors | {"input_scale": STATIC_SCALE * torch.empty(()).uniform_(0.5, 1)}, values


def fp8_block_modelopt(shape):
    tensors, values = eight_bit(shape, "weight_scale")
    return tensors | {"weight_scale": tensors["weight_scale"][:, None, :, None]}, values


def mxfp8(shape):
    tensors, values = fp8_block(shape, block=(1, 32), store=e8m0)
    return tensors | {"weight_scale_inv": tensors["weight_scale_inv"].view(torch.uint8)}, values


def mxfp4_v4(shape):
    codes = torch.randint(16, shape)
    scales = e8m0(scales_for(E2M1[codes], 1, 32))
    return {"weight": as_bytes(codes).view(torch.int8), "scale": scales}, scaled(E2M1[codes], scales, 1, 32)


def mxfp4_oss(shape):
    tensors, values = mxfp4_v4(shape)
    blocks, scales = (tensor.view(torch.uint8) for tensor in tensors.values())
    return {"blocks": blocks.unflatten(1, (-1, 16)), "scales": scales}, values


def nvfp4_modelopt(shape):
    codes, whole = torch.randint(16, shape), torch.empty(()).uniform_(1e-4, 2e-4)
    scales = (scales_for(E2M1[codes], 1, 16) / whole).clamp(max=448).to(FP8)
    tensors = {"weight": as_bytes(codes), "weight_scale": scales, "weight_scale_2": whole}
    return tensors | {"input_scale": torch.tensor(0.01)}, scaled(E2M1[codes], scales, 1, 16) * whole


def nvfp4_compressed(shape):
    given, values = nvfp4_modelopt(shape)
    tensors = {"weight_packed": given["weight"], "weight_scale": given["weight_scale"]}
    whole = {"weight_global_scale": 1 / given["weight_scale_2"][None], "input_global_scale": torch.ones(1)}
    return tensors | whole, values


def integers(shape, group, is_symmetric, dtype):
    """Returns 4-bit codes, their `[rows, groups]` scales and zero points, and their values."""
    codes = torch.randint(16, shape)
    scales = scales_for(codes, 1, group).to(dtype)
    zeros = torch.full(scales.shape, 8) if is_symmetric else torch.randint(5, 11, scales.shape)
    return codes, scales, zeros, scaled(codes - zeros.repeat_interleave(group, 1), scales, 1, group)


def int4_compressed(shape):
    codes, scales, _, values = integers(shape, 32, True, torch.bfloat16)
    return {
        "weight_packed": as_words(codes),
        "weight_scale": scales,
        "weight_shape": torch.tensor(shape),
    }, values


def awq(shape):
    def packed(nibbles):
        return as_words(nibbles.T.unflatten(1, (-1, 8))[:, :, AWQ_ORDER].flatten(1))

    codes, scales, zeros, values = integers(shape, 64, False, torch.float16)
    return {"qweight": packed(codes), "qzeros": packed(zeros), "scales": scales.T}, values


def gptq(shape, is_symmetric=True, offset=1):
    codes, scales, zeros, values = integers(shape, 64, is_symmetric, torch.float16)
    tensors = {"qweight": as_words(codes).T, "qzeros": as_words(zeros.T - offset), "scales": scales.T}
    return tensors | {"g_idx": torch.arange(shape[1], dtype=torch.int32) // 64}, values


def by_compressed_tensors(scheme, shape):
    """Has the library itself choose the scales, pack the matrix, and unpack it again."""
    from compressed_tensors.compressors import compress_module, decompress_module
    from compressed_tensors.quantization import initialize_module_for_quantization
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    module, options = torch.nn.Linear(shape[1], shape[0], bias=False, dtype=torch.bfloat16), scheme.weights
    initialize_module_for_quantization(module.requires_grad_(False), scheme)
    weight = module.weight.normal_(std=shape[1] ** -0.5)
    rows, groups = torch.atleast_2d(module.weight_scale).shape
    blocks = weight.view(rows, shape[0] // rows, groups, -1)
    whole = None
    if hasattr(module, "weight_global_scale"):
        whole = module.weight_global_scale.copy_(generate_gparam(weight.min(), weight.max()))
    scales, zeros = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), options, whole)
    module.weight_scale.copy_(scales.view_as(module.weight_scale))
    module.weight_zero_point.copy_(zeros.view_as(module.weight_zero_point))
    for name, tensor in module.named_parameters():
        if name.startswith("input"):
            tensor.fill_(0 if "zero" in name else STATIC_SCALE)
    compress_module(module)
    tensors = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    decompress_module(module)
    return tensors, module.weight.float()
