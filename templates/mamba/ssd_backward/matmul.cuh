{% if WGMMA %}
{% include "lib/tile_wgmma.cuh" %}
{% from "lib/wgmma.cuh.j2" import wgmma_widths %}
{{ wgmma_widths(32, CHANNELS, WIDTH) }}
using Mma = WarpgroupMma;
{% else %}
{% include "lib/tile_mma.cuh" %}
using Mma = WarpMma;
{% endif %}
