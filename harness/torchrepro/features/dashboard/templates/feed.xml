<?xml version="1.0" encoding="utf-8"?>
{% set base = options.url or "" %}
<feed xmlns="http://www.w3.org/2005/Atom">
  <id>{{ id }}</id>
  <title type="text">{{ options.title }}: changes</title>
  <updated>{{ overview.updated.isoformat() }}</updated>
  <author><name>torchrepro</name></author>
  <link rel="self" href="{{ base }}feed.xml"/>
  <link rel="alternate" href="{{ base }}changes.html"/>
  {% for entry in entries %}
  <entry>
    <id>{{ entry.id }}</id>
    <title type="text">{{ entry.title }}</title>
    <updated>{{ entry.when.isoformat() }}</updated>
    <link rel="alternate" href="{{ base }}stacks/{{ entry.status.slug }}.html"/>
    <content type="xhtml"><div xmlns="http://www.w3.org/1999/xhtml"><ul>
      {% for line in entry.lines or [entry.summary] %}
      <li>{{ line }}</li>
      {% endfor %}
    </ul></div></content>
  </entry>
  {% endfor %}
</feed>
