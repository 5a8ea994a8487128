"""PDF and Word files, written by libraries that people use for it."""

import io

import docx
import fpdf
import pypdf
from PIL import Image


def pdf(*pages):
    """A page given as None holds a picture and no text."""
    document = fpdf.FPDF()
    document.set_font("Helvetica", size=12)
    for text in pages:
        document.add_page()
        if text is None:
            document.image(Image.new("L", (8, 8)))
        else:
            document.multi_cell(0, 8, text, align="L")
    return bytes(document.output())


def locked(data, password):
    writer = pypdf.PdfWriter(clone_from=io.BytesIO(data))
    writer.encrypt(password, "owner", algorithm="AES-128")
    return saved(writer.write)


def word(heading, *paragraphs):
    document = docx.Document()
    document.add_heading(heading)
    for text in paragraphs:
        document.add_paragraph(text)
    return document


def saved(write):
    buffer = io.BytesIO()
    write(buffer)
    return buffer.getvalue()
