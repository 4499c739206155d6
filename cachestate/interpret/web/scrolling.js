// Puts a line above each table or diagram that is cut off at its side, since phones show no scroll bars.

function markScrolling() {
  for (const box of document.querySelectorAll(".scroll")) {
    if (!box.previousElementSibling?.matches(".scrolls")) box.before(make("p", { class: "aside scrolls" }, "← Scroll sideways to see the rest →"));
    box.previousElementSibling.hidden = box.scrollWidth <= box.clientWidth + 1;
  }
}

markScrolling();
new MutationObserver(markScrolling).observe(document.querySelector("main"), { childList: true, subtree: true, attributeFilter: ["open"] });
addEventListener("resize", markScrolling);
