import torch
from transformers import AutoModelForCausalLM

from tests.support import write_llama

TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}: {{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{{ ' no' if enable_thinking is false }}{% endif %}"
)


def write_chat_model(folder, **overrides):
    write_llama(folder, **overrides)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def write_adapter(base, folder, seed=0, **options):
    """A LoRA that changes the replies."""
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(seed)
    config = LoraConfig(r=4, target_modules="all-linear", **options)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder, save_embedding_layers=False)
    return folder
