"""From a model's name to streamed text: what chat, serving and batch runs share. It imports torch only if it must."""
