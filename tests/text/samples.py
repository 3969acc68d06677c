"""Real tokenizers in the hub's format, tools, and small PDF files."""

import atexit
import functools
import io
import json
import shutil
import tempfile
from pathlib import Path

import pypdf
from pypdf.generic import ContentStream, DictionaryObject, NameObject

from transom.text import load_tokenizer

HUB = {"granite": "ibm-granite/granite-3.1-1b-a400m-instruct", "smollm": "HuggingFaceTB/SmolLM2-135M-Instruct"}
MISTRAL = {
    "v1": "tokenizer.model.v1",
    "v3": "mistral_instruct_tokenizer_240323.model.v3",
    "tekken": "tekken_240718.json",
}


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "description": "Does it.", "parameters": parameters}}


TOOLS = [tool("scale", by={"type": "integer"}), tool("note", text={"type": "string"})]
TWO_CALLS = """[{"name": "scale", "arguments": {"by": 12}}, {"name": "note", "arguments": {"text": "it's ] done"}}]"""


def user(content):
    return {"role": "user", "content": content}


def mistral_file(name):
    import mistral_common

    return Path(mistral_common.__file__).parent / "data" / MISTRAL[name]


@functools.cache
def tokenizer_folder(name):
    """Mistral's own files are converted by transformers, and get mistral-common's template for them."""
    if name in HUB:
        from huggingface_hub import hf_hub_download

        files = [hf_hub_download(HUB[name], file) for file in ("tokenizer.json", "tokenizer_config.json")]
        return Path(files[0]).parent

    from mistral_common.integrations.chat_templates.chat_templates import convert_tokenizer_to_chat_template
    from transformers import LlamaTokenizer
    from transformers.integrations.mistral.tokenizer import MistralConverter

    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder)
    if name == "tekken":
        MistralConverter(str(mistral_file(name))).converted().save(str(folder / "tokenizer.json"))
        (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"}))
    else:
        shutil.copy(mistral_file(name), folder / "tokenizer.model")
        LlamaTokenizer.from_pretrained(folder, add_bos_token=True).save_pretrained(folder)
    (folder / "chat_template.jinja").write_text(convert_tokenizer_to_chat_template(mistral_file(name)))
    return folder


@functools.cache
def real_tokenizer(name):
    return load_tokenizer(tokenizer_folder(name))


def pdf(*pages, **encryption):
    """A PDF with one line of text on each page."""
    writer = pypdf.PdfWriter()
    font = {"/Type": "/Font", "/Subtype": "/Type1", "/BaseFont": "/Helvetica"}
    font = DictionaryObject({NameObject(key): NameObject(value) for key, value in font.items()})
    for text in pages:
        page = writer.add_blank_page(300, 100)
        page["/Resources"][NameObject("/Font")] = DictionaryObject({NameObject("/F1"): font})
        content = ContentStream(None, writer)
        content.set_data(f"BT /F1 12 Tf 10 50 Td ({text}) Tj ET".encode())
        page.replace_contents(content)
    if encryption:
        writer.encrypt(algorithm="AES-128", **encryption)
    file = io.BytesIO()
    writer.write(file)
    return file.getvalue()
