"""GPT-2: learned positions, layer norms, and projections stored transposed."""

from tscompile.families.blocks import ACTIVATIONS, Network
from tscompile.ir.ops import Activation, Add, Attention, Gather


def gpt2(net: Network) -> str:
    config, model = net.config, net.prefix("transformer.")

    def size(name: str, alias: str, default: int) -> int:
        return config.integer(alias, config.integer(name, default))

    hidden, heads = size("n_embd", "hidden_size", 768), size("n_head", "num_attention_heads", 12)
    if hidden % heads:
        config.refuse("n_head", f"it must divide the width, {hidden}")
    positions, inner = size("n_positions", "max_position_embeddings", 1024), config.integer("n_inner", 4 * hidden)
    epsilon = config.number("layer_norm_epsilon", 1e-5)
    activation = Activation(config.choice("activation_function", ACTIVATIONS, "gelu_new"))
    scale = (hidden // heads) ** -0.5 if config.flag("scale_attn_weights", True) else 1.0
    scale_by_layer = config.flag("scale_attn_by_inverse_layer_idx", False)
    net.limit_context(positions)

    def project(x: str, name: str, width: int) -> str:
        return net.linear(x, name, width, bias=True, transposed=True)

    embedding = net.weight(f"{model}wte.weight", config.integer("vocab_size", 50257), hidden)
    places = net.weight(f"{model}wpe.weight", positions, hidden)
    x = net(Add(), net(Gather(), embedding, "tokens"), net(Gather(), places, "positions"))
    for layer in net.layers("num_hidden_layers", config.integer("n_layer", 12)):
        name = f"{model}h.{layer}"
        normed = net.layer_norm(x, f"{name}.ln_1", epsilon)
        q, k, v = net.linears(normed, f"{name}.attn.c_attn", (hidden,) * 3, bias=True, transposed=True)
        mixed = net.attention(q, k, v, Attention(hidden // heads, scale / (layer + 1) if scale_by_layer else scale))
        x = net(Add(), x, project(mixed, f"{name}.attn.c_proj", hidden))
        widened = project(net.layer_norm(x, f"{name}.ln_2", epsilon), f"{name}.mlp.c_fc", inner)
        x = net(Add(), x, project(net(activation, widened), f"{name}.mlp.c_proj", hidden))
    x = net.layer_norm(net(Gather(), x, "outputs"), f"{model}ln_f", epsilon)
    return net.head(x, embedding, config.flag("tie_word_embeddings", True))
