"""Colors and drawing primitives for SVG diagrams. Building an element tree prevents markup injection through names."""

from xml.etree import ElementTree

TEXT_COLOR, MUTED_COLOR, INACTIVE_COLOR = "#1f2937", "#6b7280", "#d1d5db"
SPIKING_COLOR, ANALOG_COLOR, DELAY_COLOR = "#2563eb", "#d97706", "#be185d"
CHARACTER_WIDTH = 7.4  # an upper estimate of the mean width, in pixels


def get_fill_color(stroke_color: str) -> str:
    """Return the light fill color that matches `stroke_color`."""
    return {SPIKING_COLOR: "#dbeafe", ANALOG_COLOR: "#fef3c7"}.get(stroke_color, "#f3f4f6")


class Drawing:
    """An SVG document with a white background. Coordinates are in pixels."""

    def __init__(self) -> None:
        font = {"font-family": "system-ui, Helvetica, Arial, sans-serif", "font-size": "12"}
        self.root = ElementTree.Element("svg", {"xmlns": "http://www.w3.org/2000/svg", "class": "hybridc", **font})
        self.add_element("rect", width="100%", height="100%", fill="white")

    def add_element(self, tag: str, **attributes: object) -> ElementTree.Element:
        """Append an element and return it.

        Args:
            tag: The SVG element name.
            **attributes: Its attributes. Underscores in their names become hyphens.
        """
        svg_attributes = {
            name.replace("_", "-"): f"{value:.1f}" if isinstance(value, float) else str(value)
            for name, value in attributes.items()
        }
        return ElementTree.SubElement(self.root, tag, svg_attributes)

    def add_text(
        self, x: float, y: float, text: str, anchor: str = "start", fill: str = TEXT_COLOR, **attributes: object
    ) -> None:
        """Append one line of text.

        Args:
            x: The horizontal position of the anchor.
            y: The vertical center of the line.
            text: The content. Unprintable characters, which XML cannot represent, become spaces.
            anchor: The SVG `text-anchor`: start, middle or end.
            fill: The text color.
            **attributes: Further attributes, as in `add_element`.
        """
        element = self.add_element("text", x=x, y=y + 4, text_anchor=anchor, fill=fill, **attributes)
        element.text = "".join(character if character.isprintable() else " " for character in text)

    def add_arrowhead(self, x: float, y: float, dx: int, dy: int, color: str) -> None:
        """Append an axis-aligned arrowhead.

        Args:
            x: The horizontal position of the tip.
            y: The vertical position of the tip.
            dx: The horizontal direction: -1, 0 or 1.
            dy: The vertical direction: -1, 0 or 1.
            color: The fill color.
        """
        corners = [(x, y), (x - 7 * dx - 4 * dy, y - 7 * dy - 4 * dx), (x - 7 * dx + 4 * dy, y - 7 * dy + 4 * dx)]
        points = " ".join(f"{corner_x:.1f},{corner_y:.1f}" for corner_x, corner_y in corners)
        self.add_element("polygon", points=points, fill=color)

    def to_svg(self, width: float, height: float) -> str:
        """Serialize the document with a viewport of `width` by `height` pixels."""
        self.root.attrib |= {"width": f"{width:.0f}", "height": f"{height:.0f}"}
        self.root.set("viewBox", f"0 0 {width:.0f} {height:.0f}")
        ElementTree.indent(self.root)
        return ElementTree.tostring(self.root, encoding="unicode") + "\n"
