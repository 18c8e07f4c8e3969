"""The output of `nvidia-smi -q` or `-q -x`, as one kind of tree.

Tags are in lower case, with letters and digits only: "Bus Id" and <bus_id> are both `busid`.
"""

import re
from xml.etree import ElementTree

_HEADING = re.compile(r"GPU ([0-9A-Fa-f]+:[0-9A-Fa-f:.]+)$")
_NO_HANDLE = re.compile(r"Unable to determine the device handle for GPU\s?(?:\d+: )?(\S+): (.+)")
_WITH_DETAILS = re.compile(r"(.*?)\s+:(?: (.*))?$")


def parse(text):
    """The root, which has a <gpu> for each card. One that cannot be opened has a <refusal>."""
    if "<nvidia_smi_log" in text:
        root = _from_xml(text)
    elif re.search(r"(?m)^\s*Attached GPUs\s+:", text):
        root = _from_text(text)
    else:
        raise ValueError("it is not the output of nvidia-smi -q or nvidia-smi -q -x")
    for address, error in _NO_HANDLE.findall(text):
        card = ElementTree.SubElement(root, "gpu", id=address)
        ElementTree.SubElement(card, "refusal").text = error.strip()
    return root


def _tag(name):
    return re.sub(r"[^a-z0-9]", "", name.lower()) or "unnamed"


def _from_xml(text):
    """A prompt before it or after it is left out, and so are the later rounds of a loop."""
    start = text.index("<nvidia_smi_log")
    body, end, _ = text[start:].partition("</nvidia_smi_log>")
    try:
        root = ElementTree.fromstring(body + end)
    except ElementTree.ParseError as error:
        raise ValueError(f"its XML is damaged or cut short ({error})") from error
    for element in root.iter():
        element.tag = _tag(element.tag)
    return root


def _from_text(text):
    """Indentation gives the nesting."""
    rounds = [part for part in re.split("=+NVSMI LOG=+", text) if "Attached GPUs" in part]
    if len(rounds) > 1:
        raise ValueError(f"it holds {len(rounds)} outputs of nvidia-smi. Keep one")
    root = ElementTree.Element("nvidiasmilog")
    parents = [(-1, root)]
    for line in filter(str.strip, rounds[0].expandtabs().splitlines()):
        depth, line = len(line) - len(line.lstrip()), line.strip()
        while parents[-1][0] >= depth:
            parents.pop()
        if heading := _HEADING.match(line):
            element = ElementTree.SubElement(root, "gpu", id=heading[1])
        else:
            field = _WITH_DETAILS.match(line)
            element = ElementTree.SubElement(parents[-1][1], _tag(field[1] if field else line))
            element.text = field and field[2]
        parents.append((depth, element))
    return root
