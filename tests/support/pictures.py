"""Pictures and documents, made on the spot."""

import io

from PIL import Image, ImageDraw


def picture_bytes(colour="red", size=(120, 80), kind="PNG", shape="ellipse", **details):
    image = Image.new("RGB", size, "white")
    getattr(ImageDraw.Draw(image), shape)((size[0] // 8, size[1] // 8, size[0] // 2, size[1] * 3 // 4), fill=colour)
    image.save(file := io.BytesIO(), kind, **details)
    return file.getvalue()


def pdf_bytes(*pages, trailer=""):
    """Each page is a list of rows, and a row a list of cells."""
    kids = " ".join(f"{4 + 2 * number} 0 R" for number in range(len(pages)))
    objects = ["<</Type/Catalog/Pages 2 0 R>>", f"<</Type/Pages/Kids[{kids}]/Count {len(pages)}>>"]
    objects.append("<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>")
    for rows in pages:
        cells = [(72 + 150 * x, 700 - 20 * y, cell) for y, row in enumerate(rows) for x, cell in enumerate(row)]
        drawing = "\n".join("BT /F 12 Tf {} {} Td ({}) Tj ET".format(*cell) for cell in cells)
        page = "/Type/Page/Parent 2 0 R/MediaBox[0 0 612 792]/Resources<</Font<</F 3 0 R>>>>"
        objects += [
            f"<<{page}/Contents {len(objects) + 2} 0 R>>",
            f"<</Length {len(drawing)}>>stream\n{drawing}\nendstream",
        ]
    body = "".join(f"{number} 0 obj\n{content}\nendobj\n" for number, content in enumerate(objects, 1))
    return f"%PDF-1.4\n{body}trailer\n<</Root 1 0 R{trailer}>>\n%%EOF".encode()
