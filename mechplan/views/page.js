async function unpack(holder) {
  const bytes = Uint8Array.from(atob(holder.textContent), (character) => character.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  const script = document.createElement("script");
  script.textContent = await new Response(stream).text();
  document.head.append(script);
}

(async () => {
  for (const holder of document.querySelectorAll('script[type="text/gzip"]')) await unpack(holder);
  JSON.parse(document.getElementById("blocks").textContent).forEach((block, number) => {
    const id = `block-${number}`;
    if (block.kind === "figure") {
      Plotly.newPlot(id, block.figure.data, block.figure.layout, { responsive: true, displaylogo: false });
    } else if (block.kind === "circuitsvis") {
      CircuitsVis.render(id, CircuitsVis[block.view], block.props);
    }
  });
})();
