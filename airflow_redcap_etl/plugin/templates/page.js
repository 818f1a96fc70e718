// Makes the page behave as part of Airflow's, which frames it: its theme, time zone and links.
const airflow = window.parent;

if (airflow !== window) {
  const root = airflow.document.documentElement;
  const followTheme = () => {
    document.documentElement.style.colorScheme = root.classList.contains("dark") ? "dark" : "light";
  };
  followTheme();
  new MutationObserver(followTheme).observe(root, { attributeFilter: ["class"] });

  // A link would open a second Airflow inside the frame, so hand it to the outer one's router.
  document.addEventListener("click", (event) => {
    const link = event.target.closest("a");
    if (!link) return;
    event.preventDefault();
    airflow.history.pushState(null, "", link.getAttribute("href"));
    airflow.dispatchEvent(new PopStateEvent("popstate"));
  });
}

// Swedish dates read 2026-01-31 14:05, as Airflow's own do.
const timeZone = JSON.parse(localStorage.getItem("timezone")) ?? undefined;
const clock = new Intl.DateTimeFormat("sv", { dateStyle: "short", timeStyle: "short", timeZone });
for (const time of document.querySelectorAll("time")) {
  time.title = time.textContent;
  time.textContent = clock.format(new Date(time.dateTime));
}
