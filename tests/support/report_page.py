"""report.html, parsed."""

from html.parser import HTMLParser


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.elements = []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.elements.append({"tag": tag, "text": "", **dict(attributes)})

    def handle_endtag(self, tag):
        self.elements.append({"tag": f"/{tag}", "text": ""})

    def handle_data(self, data):
        if self.elements:
            self.elements[-1]["text"] += data

    def texts(self, *tags):
        return [element["text"] for element in self.elements if element["tag"] in tags]

    def assert_is_inert(self):
        assert not {element["tag"] for element in self.elements} & {"script", "img", "link", "iframe", "a"}
        assert not [key for element in self.elements for key in element if key in ("src", "href") or key[:2] == "on"]
        assert not any(word in self.texts("style")[0] for word in ("url(", "@import"))
