<?xml version="1.0" encoding="utf-8"?>
<rss version="2.0" xmlns:atom="http://www.w3.org/2005/Atom">
<channel>
  <title>{{ wall.title }}</title>
  <link>{{ wall.site_url or wall.profile_url }}</link>
  <description>Merged pull requests by {{ wall.login }}</description>
  <generator>{{ generator }}</generator>
  {% if wall.site_url %}
  <atom:link href="{{ wall.site_url }}feed.xml" rel="self" type="application/rss+xml"/>
  {% endif %}
  {% for entry in merges %}
  <item>
    <title>{{ entry.pull.reference }}: {{ entry.pull.title }}</title>
    <link>{{ entry.pull.url }}</link>
    {# GitHub's id survives a new title and a renamed repository. #}
    <guid isPermaLink="false">prwall:{{ host }}:{{ entry.pull.id }}:merged</guid>
    <pubDate>{{ entry.date | rfc822 }}</pubDate>
    {# Readers take a description for HTML, so it is escaped twice. #}
    <description>Merged into {{ entry.project | escape | forceescape }}: {{ entry.pull.title | escape | forceescape }}</description>
  </item>
  {% endfor %}
</channel>
</rss>
