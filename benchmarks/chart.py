"""A bar chart of speed-ups, as SVG."""

import math

_COLOURS = "#2f6fb3", "#e08a1e"
_WIDTH, _LEFT, _RIGHT, _TOP, _ROW, _BAR = 720, 140, 60, 56, 30, 11


def speedup_chart(title, series):
    """`series` maps a legend entry to `{row: ratio}`. Bars start at 1, on a logarithmic axis."""
    rows = list(dict.fromkeys(row for ratios in series.values() for row in ratios))
    powers = [math.log2(ratio) for ratios in series.values() for ratio in ratios.values()]
    low, high = math.floor(min(0, *powers)), math.ceil(max(1, *powers))
    bottom = _TOP + _ROW * len(rows)

    def x(ratio):
        return round(_LEFT + (math.log2(ratio) - low) / (high - low) * (_WIDTH - _LEFT - _RIGHT))

    def text(left, top, content, anchor="start"):
        return f'<text x="{left}" y="{top}" text-anchor="{anchor}">{content}</text>'

    def box(left, top, width, height, colour):
        return f'<rect x="{left}" y="{top}" width="{width}" height="{height}" fill="{colour}"/>'

    parts = [box(0, 0, _WIDTH, bottom + 28, "white"), text(_LEFT, 20, title)]
    for ratio in (2**power for power in range(low, high + 1)):
        parts.append(box(x(ratio), _TOP, 1, bottom - _TOP, "#333" if ratio == 1 else "#ddd"))
        parts.append(text(x(ratio), bottom + 16, f"{ratio:g}×", "middle"))
    parts += [text(_LEFT - 8, _TOP + _ROW * i + 19, row, "end") for i, row in enumerate(rows)]
    for place, ((label, ratios), colour) in enumerate(zip(series.items(), _COLOURS)):
        legend = _LEFT + 260 * place
        parts += [box(legend, 32, _BAR, _BAR, colour), text(legend + 16, 42, label)]
        for row, ratio in ratios.items():
            top = _TOP + _ROW * rows.index(row) + 3 + (_BAR + 1) * place
            start, end = sorted((x(1), x(ratio)))
            parts.append(box(start, top, end - start, _BAR, colour))
            parts.append(text(end + 4, top + 10, f"{ratio:.2f}×"))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{bottom + 28}"'
        ' font-family="sans-serif" font-size="12" fill="#222">\n' + "\n".join(parts) + "\n</svg>\n"
    )
